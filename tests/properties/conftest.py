import hypothesis
import pytest

USUAL_CASES = 300


@pytest.fixture
def holds(request):
    """Runs a property on its share of the cases: always the same few, or with `--cases` new ones."""
    cases = request.config.getoption("--cases")

    def run(share, strategy, check):
        wanted, ran = max(round((cases or USUAL_CASES) * share), 1), []

        @hypothesis.settings(
            max_examples=wanted,
            derandomize=not cases,
            database=None,
            deadline=None,
            print_blob=True,
            report_multiple_bugs=False,
            phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * bool(request.config.getoption("--shrink"))],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(strategy)
        def test(case):
            check(case)
            ran.append(True)

        test()
        assert len(ran) >= wanted

    return run
