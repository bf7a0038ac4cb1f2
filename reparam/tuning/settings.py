"""The constants of warm-up."""

from typing import NamedTuple


class Settings(NamedTuple):
    """Lengths are in draws per chain."""

    # No more chains than this take part. Any others start from their draws.
    chains: int = 8
    # Windows in which each chain has coordinates of its own, and how many may be added.
    per_chain_windows: tuple[int, ...] = (15, 20, 25)
    most_extra_per_chain: int = 8
    first_step_size: float = 0.1
    per_chain_gain: float = 1.5
    per_chain_depth: int = 6
    # Windows with shared coordinates.
    shared_windows: tuple[int, ...] = (30, 50, 100, 150)
    # The last is left out if the Fisher divergence per dimension is already below this.
    close_misfit: float = 0.02
    most_extra_shared: int = 3
    shared_gain: float = 0.7
    # The step size settles, and then these multiples of it take turns.
    settling_draws: int = 25
    ladder_draws: int = 150
    ladder: tuple[float, ...] = (0.55, 0.68, 0.82, 1.0, 1.15, 1.32)
    # What a kept draw's share of compiling and tuning costs, in gradients.
    overhead: float = 15.0
    # A joint block is tried once it may give this many times the effective draws for the work:
    # after each of the first windows, when the other coordinates may yet improve, and at the end.
    joint_least_gains: tuple[float, ...] = (15.0, 3.0, 1.3)
    retry_least_gain: float = 3.0
    least_members: int = 8
    most_hyperparameters: int = 40
    # The first of its windows is repeated while the chains are still on their way.
    joint_windows: tuple[int, ...] = (30, 60)
    most_joint_repeats: int = 10
    # Coordinates that were tuned before get such windows, until the chains have settled.
    resuming_draws: int = 40
    most_resuming_windows: int = 10
    # Rounds of fitting with no chain, and how many draws the progress bar counts for each.
    matching_rounds: int = 25
    draws_for_a_round: int = 10
    keeps_unsettled_fit: bool = False

    # The linear map's rank. In a `large_dim`, the dimension itself limits the step size, so the
    # maps are kept cheap.
    rank: int = 48
    large_dim: int = 512
    large_rank: int = 12
    # In a longer scan, a transport at each step makes a gradient up to 200 times as costly.
    long_scan: int = 512
    # A fit sees at most this many numbers, which bounds its time and memory.
    most_fitted_numbers: int = 1_200_000
    # Above `flow_dim`, warm-up has too few draws to train a flow. It always gets `flow_draws`,
    # so that training compiles once.
    flow_dim: int = 32
    flow_draws: int = 640
    flow_rounds: int = 6

    # The search for modes doubles its starts until `enough_hits` of them reach the highest peak.
    search_starts: int = 48
    most_search_starts: int = 3072
    most_search_gradients: int = 60_000
    climbing_steps: int = 60
    enough_hits: int = 8
    # With fewer hits than this among this many peaks, a higher one may well have been missed.
    least_hits: int = 3
    many_peaks: int = 8
    # Chains of `trial_draws` start at up to `most_trials` peaks. Those that stay are weighed.
    most_trials: int = 8
    trial_draws: int = 16
    weighing_windows: tuple[int, ...] = (50, 100)
    # A mode with less than this share of the heaviest one's mass is negligible.
    least_share: float = 1e-3
    most_moves: int = 2

    def planned_draws(self, *, tuned: bool) -> int:
        """The length of a warm-up that needs nothing extra."""
        if tuned:
            return self.resuming_draws
        windows = sum(self.per_chain_windows) + sum(self.shared_windows)
        return windows + self.settling_draws + self.ladder_draws + self.trial_draws

    def lagging_margin(self, dim: int) -> float:
        """A gap in log mass far wider than the error of an estimate from one short window."""
        return 30 + dim / 4
