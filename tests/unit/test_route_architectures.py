"""What a route to another architecture makes of a job's requirements."""

import itertools

import classad2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_routes import VO
from test_routes import settings as routes

from condor_hooks.condor.ads import load_htcondor_functions
from condor_hooks.routing import architectures, conditions, jobs

X86, ARM, POWER = (f'TARGET.Arch == "{arch}"' for arch in ("X86_64", "aarch64", "ppc64le"))
MACHINES = [
    classad2.ClassAd(f'[Arch = "aarch64"; Requirements = true; Memory = {memory}; {more}]')
    for memory, more in itertools.product((1, 9), ("", "HasFoo = true", "HasFoo = false"))
]


def job(requirements):
    load_htcondor_functions()
    return classad2.ClassAd(f'[Requirements = {requirements}; JobUniverse = 5; AuthTokenIssuer = "{VO}"]')


def routed(requirements):
    return classad2.ExprTree(architectures.WITHOUT_DEMAND).eval(job(requirements))


def matched(requirements):
    return [machine.matches(job(requirements)) for machine in MACHINES]


def allowed(requirements):
    return classad2.ExprTree(architectures.allows("aarch64")).eval(job(requirements))


@pytest.mark.parametrize(
    "template",
    [
        "{}",
        "(TARGET.Memory > 5 || TARGET.HasFoo) && ({}) && (TARGET.Memory < 99)",
        "((TARGET.HasFoo =?= true && ({})) && TARGET.Memory > 5)",
        'regexp("[(]\\"|", "a ? b") && {}',
    ],
)
@pytest.mark.parametrize("demand", [X86, 'arch =?= "ppc64le"', ARM])
def test_a_plain_demand_for_an_architecture_goes(template, demand):
    assert matched(routed(template.format(demand))) == matched(template.format("true"))
    assert any(matched(template.format("true"))) and allowed(template.format(demand))


@pytest.mark.parametrize(
    ("requirements", "can_run"),
    [
        (f"{X86} ? TARGET.Memory > 5 : TARGET.Memory < 5", True),
        (f"ifThenElse({X86}, TARGET.HasFoo, TARGET.HasFoo =!= true)", True),
        (f"ifThenElse(({X86} && true), false, true)", True),
        (f"({X86} && TARGET.Memory > 5) || TARGET.HasFoo", True),
        (f"{X86} && TARGET.Memory > 5 || TARGET.HasFoo", True),
        (f"!(TARGET.Memory > 5 && {X86})", True),
        (f"({X86}) == false", True),
        (f"TARGET.Memory > ({X86} ? 99 : 5)", True),
        (f"{X86} || isUndefined(TARGET.HasFoo) == false", True),
        (f"{X86} || (TARGET.HasFoo ?: false)", True),
        ('size("(Arch == \\"X86_64\\")") == 18', True),
        (f"{X86} ? TARGET.Memory > 5 : false", False),
        (f"ifThenElse({ARM}, false, TARGET.HasFoo)", False),
        (f"({X86} || {POWER}) && TARGET.HasFoo =?= true", False),
        (f"({X86} && TARGET.HasFoo) || ({POWER} && TARGET.Memory > 5)", False),
        ('TARGET.Arch != "aarch64" && TARGET.Memory > 5', False),
        ('Arch =!= "aarch64"', False),
        (f"!({ARM})", False),
        ('member(TARGET.Arch, {"X86_64", "ppc64le"}) && TARGET.HasFoo', False),
        ('regexp("^(x86|ppc)", Arch, "i")', False),
    ],
)
def test_any_other_test_is_left_to_the_machine_and_a_job_that_cannot_run_there_takes_the_next_route(
    requirements, can_run
):
    assert matched(routed(requirements)) == matched(requirements) and any(matched(requirements)) == can_run
    claim = routes(arm={"KIND": "claim", "ARCH": "aarch64", "ISSUER": VO}).routes
    assert jobs.satisfies(job(requirements), conditions.requirements(claim[0], claim)) == can_run
    assert jobs.satisfies(job(requirements), " && ".join(conditions.exclusions(claim))) != can_run


FORMS = ["{} && {}", "{} || {}", "({}) && ({})", "!({} && {})", "({} ? {} : {})", "ifThenElse({}, {}, {})"]
TESTS = [X86, ARM, 'Arch != "aarch64"', "TARGET.Memory > 5", "TARGET.HasFoo =?= true", "(TARGET.HasFoo ?: false)"]


def combined(parts):
    return st.builds(str.format, st.sampled_from(FORMS), parts, parts, parts)


@given(st.recursive(st.sampled_from(TESTS), combined, max_leaves=9))
def test_no_job_that_could_run_is_declined_and_no_choice_is_changed(requirements):
    assert allowed(requirements) or not any(matched(routed(requirements)))
    choice = f"({requirements}) || false"
    assert matched(routed(f"({choice}) && ({X86})")) == matched(choice)
