"""Embeds documents, retrieves three for a query, and prints the two that the reranker likes best."""

import sys

from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

key, embedder, reranker, query, *texts = sys.argv[1:]
embeddings = OpenAIEmbeddings(
    model=embedder, base_url="http://localhost:8000/v1", api_key=key, check_embedding_ctx_length=False
)
found = InMemoryVectorStore.from_texts(texts, embeddings).as_retriever(search_kwargs={"k": 3}).invoke(query)
rerank = CohereRerank(model=reranker, base_url="http://localhost:8001", cohere_api_key=key, top_n=2)
for document in rerank.compress_documents(found, query):
    print(document.page_content)
