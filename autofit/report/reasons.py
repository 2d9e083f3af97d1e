"""Why a result is not vetted, and what the user can do about it. Each kind of ending has its status and its words."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from autofit.core.answer import Answer
from autofit.core.problem import Problem
from autofit.core.result import LeftOut, Result, Status
from autofit.core.trial import Outcome, Trial, Verdict, outcomes_of
from autofit.core.units import size
from autofit.knobs import SPLIT
from autofit.predict.prior import Prior
from autofit.report import phrases

_NOTABLE_SHARE = 0.1  # of the budget
NOT_MEASURED = "its trial ended without a measurement"


def out_of_time(result: Result) -> Result:
    reason = "the time budget ended before any config was confirmed"
    advice = "run the same command again to go on from the finished trials, or raise --time-budget."
    return replace(result, status=Status.OUT_OF_TIME, reason=reason, advice=[advice])


def outside_fault(result: Result, fault: Outcome, last: Trial) -> Result:
    reason = f"two launches in a row failed for a cause outside the config: {fault.reason}"
    advice = f"mend that and run the same command again; the log is trials/{last.number}/log.txt."
    return replace(result, status=Status.UNVETTED, reason=reason, error=last.error, advice=[advice])


def job_failed(result: Result, own: Trial) -> Result:
    outcome = own.outcomes[0]
    step = "this is not about memory. Mend it and run the same command again"
    if outcome.may_lack_memory:
        step = "try a smaller micro-batch, and if that fails too, look for a second cuDNN on the library path"
    advice = f"{step}; the log is trials/{own.number}/log.txt."
    return replace(result, status=Status.JOB_FAILED, reason=phrases.verdict(outcome), error=own.error, advice=[advice])


def why_unmeasured(problem: Problem, trials: Sequence[Trial], crash: Outcome | None) -> str | None:
    """Why a search without an answer has not shown that nothing fits. `crash` is of a config that may."""
    for count, trial in enumerate(trials, 1):
        # A loop that counts batches may end too soon for a sweep, and still be measured by a later launch.
        is_made_up_for = any(outcome.verdict is Verdict.FITS for outcome in outcomes_of(trials[count:]))
        if trial.out_of_scope and not is_made_up_for:
            return trial.out_of_scope
    if problem.facts.device is None:
        return "it runs out of memory before its training begins, whatever its settings"
    if crash:
        return f"{phrases.split(crash.candidate)} may fit, but it failed for another cause: {crash.reason}"
    return None


def fits_only_as_given(trials: Sequence[Trial]) -> str:
    return f"it fits as given, but {_last_failure(trials)}"


def nothing_fits(result: Result, answer: Answer, problem: Problem, trials: Sequence[Trial]) -> Result:
    if len(trials) == 1 and (barred := _barred_pins(answer, problem)):  # then memory is not the cause
        return replace(result, status=Status.NOTHING_FITS, reason=barred, advice=["mend that, or change the --pin."])
    reason = _last_failure(trials)
    advice = list(_ways_to_fit(problem, trials))
    fixed_split = [knob for knob in SPLIT if knob in problem.constraints.fixed]
    if answer.split_objection and answer.split_held and problem.given.micro_batch > 1:
        fitted = (outcome.candidate for outcome in outcomes_of(trials) if outcome.verdict is Verdict.FITS)
        if any(candidate.micro_batch < problem.given.micro_batch for candidate in fitted):
            does = "changes" if answer.split_objection.is_shown else "may change"
            reason = f"a smaller micro-batch does, but it {does} the training: {answer.split_objection.cause}"
        elif _lacks_memory_for_batch(trials):
            reason += f"; the micro-batch must stay, since {answer.split_objection.cause}"
        if not fixed_split:
            advice.insert(0, "--allow micro_batch lets the search use a smaller micro-batch all the same.")
    if fixed_split and problem.given.micro_batch > 1 and _lacks_memory_for_batch(trials):
        knob = fixed_split[0]
        if not answer.split_held:
            reason += f"; the micro-batch must stay, since {knob} cannot be set: {problem.constraints.fixed[knob]}"
        if knob == "accumulation":
            half = problem.topology.batch_of(problem.given.replace(micro_batch=problem.given.micro_batch // 2))
            advice.insert(0, f"--global-batch {half} lowers the micro-batch alone, which changes the training.")
    if answer.confirmed:
        reason = "the config below does, but it changes the training"
    return replace(result, status=Status.NOTHING_FITS, reason=reason, advice=advice)


def _lacks_memory_for_batch(trials: Sequence[Trial]) -> bool:
    return any(one.verdict.lacks_device_memory and one.phase in ("step", "eval") for one in outcomes_of(trials))


def _barred_pins(answer: Answer, problem: Problem) -> str | None:
    """The pins of which no value may be tried, and why."""
    pins, causes = [], []
    for knob, values in problem.options.pins.items():
        wanted = [LeftOut(knob, str(value)) for value in values]
        if all(what in answer.left_out for what in wanted):
            pins.append(f"{knob}={','.join(what.value for what in wanted)}")
            causes += [answer.left_out[what] for what in wanted]
    if not pins:
        return None
    return f"no config can have {' and '.join(pins)}: {'; '.join(dict.fromkeys(causes))}"


def _last_failure(trials: Sequence[Trial]) -> str:
    failures = [outcome for outcome in outcomes_of(trials) if outcome.verdict is not Verdict.FITS]
    if not failures:
        return "the pins or the checkpoints leave no other candidate to try"
    if len(trials) == 1:
        model = trials[0].facts.model
        no_room = f", or has no room for its {model.parameters:,} weights and their optimizer state" if model else ""
        return f"the job's own config does not, and every other is left out{no_room}"
    last = failures[-1]
    too_large = [outcome for outcome in outcomes_of(trials[1:]) if outcome.verdict.lacks_memory]
    if too_large and last.verdict.is_breakdown:  # a last resort that crashed does not say what is too large
        last = too_large[-1]
        return f"the last config that was too large is {phrases.split(last.candidate)} ({phrases.verdict(last)})"
    return f"the last config that was tried is {phrases.split(last.candidate)} ({phrases.verdict(last)})"


def _ways_to_fit(problem: Problem, trials: Sequence[Trial]) -> Iterator[str]:
    failures = [outcome for outcome in outcomes_of(trials) if outcome.verdict.lacks_memory]
    if any(outcome.phase == "eval" and outcome.is_projected for outcome in failures):
        yield "evaluation keeps every prediction; set eval_accumulation_steps or preprocess_logits_for_metrics."
    if problem.options.pins:
        yield "a --pin narrows the search; without it, more can be tried."
    model = problem.facts.model
    if not (model and failures):
        return
    prior = Prior(problem)
    state_matters = prior.unsharded_bytes() > _NOTABLE_SHARE * problem.budget_bytes
    if state_matters and not model.adapters and model.trainable > model.parameters / 2:
        state = size(prior.unsharded_bytes())
        yield f"LoRA would drop most of the {state} (predicted) that weights, gradients and optimizer state take."
    if problem.on_cuda and "sharding" in problem.constraints.fixed and problem.given.sharding == "none":
        yield "more GPUs would each take fewer samples of the same global batch; larger ones hold more."
    elif problem.on_cuda:
        yield "more GPUs would shard the weights and optimizer state further; larger ones also hold more activations."
    if problem.on_cuda and problem.host_bytes and prior.offloaded_bytes() > problem.host_bytes:
        needs = size(prior.offloaded_bytes())
        yield f"offload needs about {needs} (predicted) of host memory, and the job has {size(problem.host_bytes)}."
    bucket_bytes = problem.constraints.bucket_elements * problem.facts.compute_bits // 8
    if bucket_bytes > 0.02 * problem.budget_bytes:
        yield f"the buckets in the DeepSpeed config take {size(bucket_bytes)} (predicted); lower reduce_bucket_size."
    if problem.options.memory_limit_bytes:
        yield f"--memory-limit holds each device to {size(problem.options.memory_limit_bytes)}."
