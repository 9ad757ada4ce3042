"""Who a call is from: tenants, their keys and their quotas."""
