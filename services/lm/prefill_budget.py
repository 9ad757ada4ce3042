"""Divides a step's prefill tokens among the prompts that could use them."""

from triptych.services.lm.sequence import Sequence

Plan = dict[Sequence, int]  # How many tokens each sequence gets in a step.


def share_budget(prefills: Plan, tenants: list[list[Sequence]], budget: int) -> Plan:
    """`prefills` has the most that each sequence could take, and `tenants` groups those sequences.

    Each tenant in turn takes what it can. Half of that goes to its shortest requests, so that a
    long one holds nobody up, and the rest to its oldest, so that a long one is not starved.
    """
    plan: Plan = {}
    for oldest_first in tenants:
        shortest_first = sorted(oldest_first, key=_priority_and_size)
        budget -= _hand_out(plan, prefills, shortest_first, budget // 2)
        budget -= _hand_out(plan, prefills, oldest_first, budget)
    return plan


def _priority_and_size(sequence: Sequence) -> tuple[int, int]:
    return sequence.priority, sequence.remaining * sequence.choices.count


def _hand_out(plan: Plan, prefills: Plan, order: list[Sequence], budget: int) -> int:
    """Adds up to `budget` tokens to the plan, and returns how many."""
    spent = 0
    for sequence in order:
        planned = plan.get(sequence, 0)
        if tokens := min(prefills[sequence] - planned, budget - spent):
            plan[sequence] = planned + tokens
            spent += tokens
    return spent
