"""Runs `condor-hooks check` on the bridge, under knobs that its daemon never reads."""

from concurrent.futures import ThreadPoolExecutor

SITE = "CONDOR_HOOKS_SITE_DEMO_"


def check(pool, *words, **knobs):
    """Each line is a verdict, a subject and a text."""
    environment = [f"_condor_{name if name.isupper() else SITE + name.upper()}={knobs[name]}" for name in knobs]
    done = pool.bridge.attempt("env", *environment, "condor-hooks", "check", *words)
    lines = [" ".join(line.split()) for line in (done.stdout + done.stderr).splitlines()]
    assert "Traceback" not in done.stderr
    assert done.returncode == any(line.startswith("FAIL") for line in lines), lines
    return lines


def failures(lines):
    return [line.removeprefix("FAIL ") for line in lines if line.startswith("FAIL")]


def at_once(function, cases):
    with ThreadPoolExecutor(3) as threads:
        return dict(zip(cases, threads.map(function, cases)))
