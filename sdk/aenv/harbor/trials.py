"""Making Harbor record a platform fault as the outcome of a trial.

To raise one is not enough. Harbor keeps only a trial's first error, which may be the timeout that the fault
caused, and retries no timeout. It goes on to grade after an error that it does not know, maybe in another
environment. And it gives an environment no way to reach its trial, so that is found on the stack.
"""

import inspect
from collections.abc import Iterator

from harbor.models.task.verifier_mode import (
    VerifierEnvironmentDefinition,
    resolve_verifier_environment_definition,
)
from harbor.models.trial.error_policy import ErrorPolicyOverride
from harbor.models.trial.result import ExceptionInfo
from harbor.trial.trial import Trial

from aenv import PlatformFault

_NAME = PlatformFault.__name__
_POLICY = {_NAME: ErrorPolicyOverride(should_retry=True, should_grade=False, has_valid_reward=False)}


def calling_trial() -> Trial | None:
    """None for an environment that a program has made by itself."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trial):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def has_begun(trial: Trial) -> bool:
    """A program may also make a trial only to drive its environment by hand."""
    try:
        return trial.result is not None
    except RuntimeError:
        return False


def verifier_environments(trial: Trial) -> Iterator[VerifierEnvironmentDefinition]:
    """Those that the trial will start apart from the agent's."""
    task = trial.task
    for step in () if trial.config.verifier.disable else task.config.steps or [None]:
        if found := resolve_verifier_environment_definition(
            task.config, task.paths, step, validate_inputs=False
        ):
            yield found


def void(trial: Trial, fault: PlatformFault) -> None:
    """Leaves the trial with no reward, and with no error but the fault. Call it while handling that."""
    result = trial.result
    # A job that is resumed knows by this name which trials to run again.
    if not result.exception_info or result.exception_info.exception_type != "CancelledError":
        result.exception_info = ExceptionInfo.from_exception(fault, override_error_policy=_POLICY)
        trial.paths.exception_message_path.write_text(result.exception_info.exception_traceback)
    result.verifier_result = None
    for step in result.step_results or ():
        step.verifier_result = None
        if step.exception_info or step is result.step_results[-1]:
            step.exception_info = result.exception_info


def check(trial: Trial) -> None:
    """Raises the fault that another of the trial's environments has met."""
    if (error := trial.result.exception_info) and error.exception_type == _NAME:
        raise PlatformFault(error.exception_message)
