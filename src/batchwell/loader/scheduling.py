"""Gives a schedule to an order that was chosen with no regard to the blocks, and says what that order costs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from batchwell.dataset.column import Column
from batchwell.loader.budget import TOLERABLE_DECODES, Budget, SourceBudget, overflow
from batchwell.order.lookahead import schedule_ahead
from batchwell.order.plan import EpochPlan, Schedule

# Looking ahead takes about this much memory for each row of a rank's epoch, and may take the least in any case.
_BYTES_PER_TURN, _LEAST_BYTES = 16, 64 << 20


def with_schedules(plan: EpochPlan, budget: Budget, columns: Mapping[str, Column]) -> tuple[EpochPlan, str | None]:
    """Return the plan with a schedule for each source that needs one, and a warning if that decodes rows often."""
    sources = budget.sources or [SourceBudget(columns, len(next(iter(columns.values()), ())), budget)]
    if plan.schedule or any(plan.source_schedules) or not any(source.budget.windowed for source in sources):
        return plan, None
    turn_count = (plan.steps.length - plan.steps.start) // plan.steps.shard.world_size
    is_listed = turn_count * _BYTES_PER_TURN <= max(budget.memory, _LEAST_BYTES)
    rows = plan.batches(range(len(plan)))[0].rows if is_listed else None
    schedules, warning, first = list[Schedule | None](), None, 0
    for source_columns, length, share in sources:
        schedule, decodes = None, 0.0
        if share.blocks is not None and rows is None:
            decodes = length / len(share.blocks)
        elif share.blocks is not None and rows is not None:
            source_rows = rows[(first <= rows) & (rows < first + length)] - first if budget.sources else rows
            if len(source_rows):
                schedule, decoded = schedule_ahead(source_rows, share.blocks, share.room)
                decodes = decoded / len(source_rows)
        if decodes > TOLERABLE_DECODES and warning is None:
            problem, remedies = overflow(share, source_columns)
            warning = f"{problem}, so this order decodes {decodes:,.0f} rows for each that it gives. {remedies}"
        schedules.append(schedule)
        first += length
    if budget.sources:
        return dataclasses.replace(plan, source_schedules=schedules), warning
    return dataclasses.replace(plan, schedule=schedules[0]), warning
