"""For each protocol: an answer, a streamed one, and what a prompt past the context gets."""

import json
import sys

import litellm

key, model = sys.argv[1:]
BASES = {
    "openai": "http://localhost:8000/v1",
    "hosted_vllm": "http://localhost:8000/v1",
    "openai/responses": "http://localhost:8000/v1",
    "anthropic": "http://localhost:8000",
}
litellm.suppress_debug_info = True
results = {}
for provider, base in BASES.items():
    ours = {"model": f"{provider}/{model}", "api_base": base, "api_key": key}
    larger = {"model": "openai/larger", "api_key": "none", "mock_response": "From the fallback."}
    router = litellm.Router(
        [{"model_name": "ours", "litellm_params": ours}, {"model_name": "larger", "litellm_params": larger}],
        context_window_fallbacks=[{"ours": ["larger"]}],
        num_retries=0,
    )

    def ask(text, router=router, **more):
        return router.completion(
            "ours", [{"role": "user", "content": text}], max_tokens=16, temperature=0, **more
        )

    question = "What is the capital of France?"
    results[provider] = [
        ask(question).choices[0].message.content,
        "".join(chunk.choices[0].delta.content or "" for chunk in ask(question, stream=True)),
        ask("word " * 2000).choices[0].message.content,
    ]
print(json.dumps(results))
