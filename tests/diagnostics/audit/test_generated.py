import re

import jax
import pytest

from benchmarks.audit import outcome, run
from benchmarks.hand_written import generate
from reparam import audit
from tests.helpers import KEY


@pytest.mark.parametrize("seed", range(12))
def test_a_generated_model_is_not_misjudged(seed):
    case, report, _ = run(seed)
    assert outcome(case, report) in ("right", "undecided"), f"{case.source}\n{report}"


@pytest.mark.slow
def test_few_are_undecided(tolerance):
    found = [outcome(*run(seed)[:2]) for seed in range(12, 72)]
    assert set(found) <= {"right", "undecided"}
    assert found.count("undecided") <= 6
    jax.clear_caches()


def pasted(case, finding):
    """The case's source with the fix after the line that the finding names."""
    lines, number = case.source.splitlines(), int(finding.location.rpartition(":")[2])
    indent = re.match(" *", lines[number - 1])[0]
    return case._replace(source="\n".join([*lines[:number], indent + finding.fix, *lines[number:]]))


MISSING = [seed for seed in range(200) if generate(seed).fault == "missing"]


@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=[pytest.mark.slow] * (i > 3)) for i, s in enumerate(MISSING)]
)
def test_a_pasted_fix_gives_the_sound_models_density(seed):
    case = generate(seed)
    arguments = case.build("<faulty>")
    report = audit(KEY, **arguments)
    (finding,) = report.findings
    is_line = finding.fix.startswith("numpyro.factor")
    fixed = pasted(case, finding).build("<fixed>")["model"] if is_line else report.corrected
    # The terms of the sound twin come from the generator's tables.
    right = generate(seed, sound=True).build("<sound>")["model"]
    again = audit(KEY, fixed, reference=right, model_kwargs=arguments["model_kwargs"])
    assert again.ok, f"{case.source}\n{finding.fix}\n{again}"
