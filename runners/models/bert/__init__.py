"""BERT, RoBERTa, XLM-R and MPNet, as embedders and cross-encoders. It imports no other family."""
