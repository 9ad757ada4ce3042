import numpy as np
from langchain_openai import OpenAIEmbeddings

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def test_like_texts_are_close(url):
    """By default LangChain sends OpenAI's token ids, which are refused with this option's name."""
    model = OpenAIEmbeddings(model=MODEL, base_url=f"{url}/v1", check_embedding_ctx_length=False)
    cat, kitten, tax = np.array(model.embed_documents(["A cat.", "A kitten.", "Income tax."]))
    assert cat @ kitten > 0.6 > cat @ tax
