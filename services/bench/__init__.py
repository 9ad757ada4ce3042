"""`triptych bench`: workloads for any server that speaks OpenAI's API."""
