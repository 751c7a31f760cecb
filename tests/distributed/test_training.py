import jobs
import pytest

MODULES = ("training_checks", "rpc_checks", "failure_checks")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return jobs.Outcomes(tmp_path_factory.mktemp("job"), 2, *MODULES)


@pytest.mark.parametrize("name", jobs.names(*MODULES))
def test_check(outcomes, name):
    outcomes.verify(name)


def test_ddp_does_not_warn_of_a_missing_timer(outcomes):
    outcomes.verify("training_checks.check_ddp")
    assert not any("Time stats" in printed for _, printed in outcomes.endings)


@pytest.mark.slow
def test_compiled(tmp_path):
    outcomes = jobs.Outcomes(tmp_path, 2, "compile_checks")
    for name in jobs.names("compile_checks"):
        outcomes.verify(name)
