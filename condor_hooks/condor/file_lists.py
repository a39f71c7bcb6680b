"""What a split slot asks of a job's lists of files.

Each job attribute that a slot's ad names divides the autoclusters of the whole pool, and most jobs have lists of their
own. So START names only VERDICT. The starter tests the lists before it transfers anything, and a job that fails gets
the test as its VERDICT. The schedd then divides only that job by its lists.
"""

from __future__ import annotations

VERDICT = "ChirpCondorHooksRequirements"  # A shadow takes no other names from a starter than Chirp*.
START = f"TARGET.{VERDICT} =!= false"
READ_PROBLEM = "CondorHooksReadProblem"  # Why a split slot takes no job that reads from the site's storage.
_OUTSIDE, _WHOLE = '"(^|,) */|(^|[,/]) *[.][.] *($|[,/])"', '"(^|,) *[.]/* *($|,)"'
# docs/jobs.md gives the reasons.
CLAUSES = (
    "TARGET.TransferInputRemaps is undefined",
    "(TARGET.TransferCheckpoint is undefined || TARGET.TransferOutput isnt undefined || "
    'TARGET.OutputDestination is undefined && regexp("://", TARGET.TransferOutputRemaps) =!= true)',
    f"regexp({_OUTSIDE}, TARGET.TransferOutput) =!= true",
    f"regexp({_OUTSIDE}, TARGET.TransferCheckpoint) =!= true",
    f"regexp({_OUTSIDE}, TARGET.FailureFiles) =!= true",
    f"(TARGET.PreserveRelativePaths =!= true || regexp({_WHOLE}, TARGET.TransferCheckpoint) =!= true)",
    f"(TARGET.PreserveRelativePaths =!= true || regexp({_WHOLE}, TARGET.TransferOutput) =!= true)",
    'regexp("(^|,) *file:", TARGET.TransferInput, "i") =!= true',
    'regexp("^ *file:", TARGET.OutputDestination, "i") =!= true',
    'regexp("= *file:", TARGET.TransferOutputRemaps, "i") =!= true',
)
FIT = " && ".join(CLAUSES)
READS_NOTHING = (
    "TARGET.XrootdInputs is undefined && "
    'regexp("(^|[, +])(scp|sftp|roots?|davs|https)://", TARGET.TransferInput, "i") =!= true'
)
MAY_READ = f'({READ_PROBLEM} is undefined || {READ_PROBLEM} == "" || {READS_NOTHING})'


def of_job(expression: str) -> str:
    """A slot's expression about a job, as the job's own ad would have it."""
    return expression.replace("TARGET.", "MY.")


# What the starter works out for prepare.sh.
FINDINGS = {"CondorHooksFilesFit": of_job(FIT), "CondorHooksReadsNothing": of_job(READS_NOTHING)}
