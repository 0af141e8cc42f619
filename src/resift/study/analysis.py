"""The statistics of a study: means, selection by validation score, and paired significance tests."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, combinations
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from resift.evaluation.significance import ALPHA, Estimate, apply_holm_correction, estimate_across_seeds
from resift.pipeline.stages import FIRST_STAGE
from resift.study.plan import Plan, Trial
from resift.study.store import TrialResult

# These names and FIRST_STAGE are values in the CSV tables and in the JSON output.
UNTRAINED = "its untrained start"
SELECTED = "chosen by validation"

type ResultsBySeed = dict[int, list[TrialResult]]
"""One result per fold, for each seed whose folds have all finished."""


@dataclass(frozen=True)
class Contrast:
    """The difference `arm` minus `reference` in the first measure."""

    test_name: str
    arm: str
    reference: str
    estimate: Estimate
    p_holm: float

    @property
    def is_significant(self) -> bool:
        return self.p_holm < ALPHA

    @property
    def winner(self) -> str | None:
        """The significantly better system, if there is one."""
        return (self.arm if self.estimate.mean > 0 else self.reference) if self.is_significant else None

    def swap_systems(self) -> Contrast:
        mean, low, high, *_ = self.estimate
        estimate = self.estimate._replace(mean=-mean, low=-high, high=-low)
        return replace(self, arm=self.reference, reference=self.arm, estimate=estimate)


class Analysis:
    """A system is an arm with at least one complete seed, the first stage, or `SELECTED`."""

    def __init__(self, plan: Plan, results: Mapping[Trial, TrialResult]) -> None:
        self.plan = plan
        self.spec = plan.spec
        self.measure = plan.spec.measures[0]
        self._results = results
        self.arms = {name: by_seed for name in plan.trials if (by_seed := self._collect_results(name))}

    @cached_property
    def selections(self) -> dict[int, list[list[str]]]:
        """For each seed that all arms have and each fold, the arms with the best validation score.

        The first of them is the selected arm.
        """
        return {
            seed: [self._find_best_arms(seed, fold.index) for fold in self.plan.folds]
            for seed in self.spec.seeds
            if self.arms and all(seed in by_seed for by_seed in self.arms.values())
        }

    @property
    def selection_counts(self) -> Counter[str]:
        return Counter(names[0] for names in chain(*self.selections.values()))

    @property
    def tie_count(self) -> int:
        return sum(len(names) > 1 for names in chain(*self.selections.values()))

    @cached_property
    def systems(self) -> dict[str, ResultsBySeed]:
        systems = {
            FIRST_STAGE: self._collect_results(self.spec.arms[0].name, Trial.to_first_stage),
            **self.arms,
        }
        if len(self.arms) > 1:
            systems[SELECTED] = self._select_results(self.arms)
        return {name: by_seed for name, by_seed in systems.items() if by_seed}

    @cached_property
    def estimates(self) -> dict[tuple[str, str], Estimate]:
        """The first measure, by test set and system."""
        return {
            (test.name, name): estimate_across_seeds(build_score_matrix(by_seed, test.name, self.measure))
            for test in self.spec.tests
            for name, by_seed in self.systems.items()
        }

    @cached_property
    def arm_contrasts(self) -> list[Contrast]:
        return self._compute_contrasts(
            {(name, reference): self.arms[reference] for reference, name in combinations(self.arms, 2)}
        )

    @cached_property
    def baseline_contrasts(self) -> list[Contrast]:
        untrained = {name: self._collect_results(name, Trial.to_untrained) for name in self.arms}
        untrained[SELECTED] = self._select_results(untrained) if all(untrained.values()) else {}
        names = [name for name in self.systems if name != FIRST_STAGE]
        return self._compute_contrasts(
            {(name, FIRST_STAGE): self.systems.get(FIRST_STAGE, {}) for name in names}
            | {(name, UNTRAINED): untrained[name] for name in names}
        )

    @cached_property
    def reference(self) -> str:
        """The system that the answer and the main figure compare the arms with."""
        if self.spec.reference in self.arms and self.arm_contrasts:
            return self.spec.reference
        if self.spec.reference == FIRST_STAGE or not self.arm_contrasts:
            return FIRST_STAGE
        return max(self.arms, key=self.compute_validation_mean)

    def list_reference_contrasts(self, test_name: str) -> list[Contrast]:
        """Each other arm minus `reference`, in the order of the spec."""
        contrasts = [
            *self.baseline_contrasts,
            *self.arm_contrasts,
            *(contrast.swap_systems() for contrast in self.arm_contrasts),
        ]
        return [
            contrast
            for name in self.arms
            for contrast in contrasts
            if (contrast.test_name, contrast.arm, contrast.reference) == (test_name, name, self.reference)
        ]

    @cached_property
    def is_conclusive(self) -> bool:
        """Whether, on some test set, an arm beats the first stage and, if it is trained, its start."""
        wins = {(x.test_name, x.arm, x.reference) for x in self.baseline_contrasts if x.winner == x.arm}
        return any(
            (test.name, name, FIRST_STAGE) in wins
            and ((test.name, name, UNTRAINED) in wins or self.plan.trials[name][0][0].kind == "untrained")
            for test in self.spec.tests
            for name in self.arms
        )

    def count_test_queries(self, test_name: str) -> int:
        results = next(iter(self.systems.values()))
        return int(build_score_matrix(results, test_name, self.measure).shape[1])

    def list_results(self, name: str) -> list[TrialResult]:
        """A system's results over all seeds and folds."""
        return list(chain(*self.systems[name].values()))

    def compute_validation_mean(self, name: str) -> float:
        return fmean(result.validation_score or 0 for result in self.list_results(name))

    def _collect_results(
        self, arm: str, transform: Callable[[Trial], Trial] = lambda trial: trial
    ) -> ResultsBySeed:
        """The results of the arm's trials, or of the baselines that `transform` maps them to."""
        return {
            seed: [self._results[transform(trial)] for trial in trials]
            for seed, trials in zip(self.spec.seeds, self.plan.trials[arm], strict=True)
            if all(transform(trial) in self._results for trial in trials)
        }

    def _find_best_arms(self, seed: int, fold_index: int) -> list[str]:
        scores = {
            name: by_seed[seed][fold_index].validation_score or 0 for name, by_seed in self.arms.items()
        }
        return [name for name, score in scores.items() if score == max(scores.values())]

    def _select_results(self, results_by_arm: Mapping[str, ResultsBySeed]) -> ResultsBySeed:
        return {
            seed: [
                results_by_arm[names[0]][seed][fold_index] for fold_index, names in enumerate(names_by_fold)
            ]
            for seed, names_by_fold in self.selections.items()
        }

    def _compute_contrasts(self, references: Mapping[tuple[str, str], ResultsBySeed]) -> list[Contrast]:
        """`references` maps (system, reference name) to the reference's results.

        Differences are paired by query and seed. Holm's correction covers all contrasts on one test set.
        A system is not compared with one that has the same trials.
        """
        contrasts = []
        for test in self.spec.tests:
            estimates = {
                names: self._estimate_difference(test.name, self.systems[names[0]], reference, seeds)
                for names, reference in references.items()
                if (seeds := self.systems[names[0]].keys() & reference.keys())
                and any(self.systems[names[0]][seed] != reference[seed] for seed in seeds)
            }
            p_values = apply_holm_correction([estimate.p for estimate in estimates.values()])
            contrasts += [
                Contrast(test.name, *names, estimates[names], p_holm)
                for names, p_holm in zip(estimates, p_values, strict=True)
            ]
        return contrasts

    def _estimate_difference(
        self, test_name: str, system: ResultsBySeed, reference: ResultsBySeed, seeds: set[int]
    ) -> Estimate:
        system_scores, reference_scores = (
            build_score_matrix({seed: by_seed[seed] for seed in seeds}, test_name, self.measure)
            for by_seed in (system, reference)
        )
        return estimate_across_seeds((system_scores - reference_scores).round(12))


def build_score_matrix(results_by_seed: ResultsBySeed, test_name: str, measure: str) -> NDArray[np.float64]:
    """The values of `measure`, shaped [seeds, queries]. A query that is in several folds gets their mean."""
    rows = []
    for seed in sorted(results_by_seed):
        values_by_query = defaultdict(list)
        for result in results_by_seed[seed]:
            for query_id, value in result.tests[test_name].per_query[measure].items():
                values_by_query[query_id].append(value)
        rows.append([fmean(values_by_query[query_id]) for query_id in sorted(values_by_query)])
    return np.array(rows)
