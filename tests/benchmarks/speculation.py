"""Tokens a second with and without speculation, from two servers that take turns."""

import argparse
import statistics
import time

from support.cluster import question, tokens_of
from support.processes import served

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 128
PASSAGE = """The harbour town wakes early. Before sunrise the boats slip past the lighthouse,
and the baker on Mill Street lights her ovens. By seven the market square is full of crates, and
children cross the old stone bridge on their way to school. At noon a ferry arrives from the islands
with letters, tourists and the occasional goat. The afternoon belongs to the gulls, who follow the
boats home and quarrel over whatever falls from the nets. When the church bell rings six, shutters
close one after another, and the only light left on the water comes from the inn by the quay, where
the same four men have played cards every evening for thirty years.""".replace("\n", " ")
TOPICS = (
    "bees volcanoes chess rivers bread comets maps glass tides wolves paper salt kites owls tea ice"
)


def copying(_):
    request = question(f"Repeat this passage word for word:\n\n{PASSAGE}", max_tokens=TOKENS)
    request.messages.add(role="assistant").content.add(text=PASSAGE[:28])
    request.continue_final_message = True
    return [request]


def new_text(topics, **sampling):
    asked = (f"Explain in detail what is interesting about {topic}." for topic in topics)
    return [question(text, max_tokens=TOKENS, **sampling) for text in asked]


WORKLOADS = {
    "copying a passage": copying,
    "new text, greedy": lambda turn: new_text(TOPICS.split()[turn : turn + 1]),
    "new text, sampled": lambda turn: new_text(
        TOPICS.split()[turn : turn + 1], temperature=1, seed=1
    ),
    "new text, 16 streams": lambda _: new_text(TOPICS.split()),
}


def run(cluster, requests):
    """Each prompt is sent once beforehand, so that the prefix cache has it."""
    for request in requests:
        request.sampling.max_tokens = 1
    cluster.together(requests)
    for request in requests:
        request.sampling.max_tokens = TOKENS
    started = time.perf_counter()
    responses = cluster.together(requests)
    return len(requests) * TOKENS / (time.perf_counter() - started), responses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="auto")
    flags = "--no-ray", "--precision", parser.parse_args().precision, "--speculate"
    with served(MODEL, *flags, "off") as plain, served(MODEL, *flags, "auto") as speculating:
        for name, requests_for in WORKLOADS.items():
            rates, ratios, accepted, rejected = [], [], 0, 0
            for turn in range(9):
                order = (plain, speculating)[:: -1 if turn % 2 else 1]
                results = {cluster: run(cluster, requests_for(turn)) for cluster in order}
                (rate, expected), (faster, found) = results[plain], results[speculating]
                assert list(map(tokens_of, found)) == list(map(tokens_of, expected))
                rates.append(rate)
                ratios.append(faster / rate)
                accepted += sum(response.usage.accepted_draft_tokens for response in found)
                rejected += sum(response.usage.rejected_draft_tokens for response in found)
            print(
                f"{name:22} {statistics.median(rates):6.1f} tokens/s without; "
                f"{statistics.median(ratios):.2f}x with ({min(ratios):.2f} to {max(ratios):.2f}); "
                f"{accepted} drafts accepted, {rejected} rejected",
                flush=True,
            )


if __name__ == "__main__":
    main()
