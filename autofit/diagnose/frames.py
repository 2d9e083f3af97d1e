"""Where a job was, by the frames of its traceback."""

import re

# From the outside in: the first that any frame has is the phase.
_PHASES = {
    "resume": r"_load_from_checkpoint|_load_optimizer_and_scheduler|deepspeed_load_checkpoint|load_state|load_fsdp_\w+",
    "save": r"_?save(?:_checkpoint|_model|_pretrained|_state|_fsdp_\w+|_16bit_model)?|(?:get|optim)_state_dict",
    "eval": r"_?evaluate|evaluation_loop|prediction_step|validate|validation_step|estimate_loss",
    "load": r"from_pretrained|prepare(?:_model|_model_for_kbit_training)?|_prepare_deepspeed|_move_model\w*|_apply",
    "start": r"initialize|_configure_\w*optimizer|set_device|_lazy_init|init_process_group|_ddp_init_helper",
    "backward": r"backward|_engine_run_backward",
    "optimizer_step": r"step|clip_grad_norm_",
    "forward": r"forward|compute_loss",
    "data": r"_worker_loop|_pin_memory_loop|_next_data|_try_get_data|_map_single|load_dataset",
}
_PLACES = {
    "logits": r"cross_entropy|logits|log_softmax|lm_head|convert_to_fp32",
    "attention": r"attn_weights|eager_attention|scaled_dot_product|attention_scores|causal_mask",
}
_START = re.compile(r"(?:Exception ignored.*\n)?.*Traceback \(most recent call last\)")
_FRAME = re.compile(r"(?:, line \d+,|\.py:\d+)[\s│]+in[\s│]+([\w<>]+)")


def last_traceback(before: str) -> str:
    """Empty unless `before` ends with one."""
    at = before.rfind("Traceback (most recent call last)")
    if not any(_FRAME.search(line) or "╰" in line or "Traceback (" in line for line in before.splitlines()[-8:]):
        return ""
    start = before.rfind("\n", 0, max(before.rfind("\n", 0, max(at, 0)), 0)) + 1
    match = _START.search(before, start) if at >= 0 else None
    return before[match.start() :] if match else before


def phase(trace: str) -> str | None:
    functions = _FRAME.findall(trace)
    found = [name for name, pattern in _PHASES.items() if any(re.fullmatch(pattern, own) for own in functions)]
    if found[:1] == ["start"]:  # FSDP has a _lazy_init in its first forward pass
        return "forward" if "forward" in found else "load"
    if found[:2] == ["optimizer_step", "forward"]:  # Lightning runs the model in the optimizer's closure
        return "forward"
    # accelerate steps DeepSpeed's optimizer from within backward().
    if found[:2] == ["backward", "optimizer_step"] and "_engine_run_backward" not in functions:
        return "optimizer_step"
    return found[0] if found else None


def place(trace: str) -> str | None:
    """What the innermost frames were making."""
    starts = [match.start() for match in _FRAME.finditer(trace)]
    for start in reversed(starts[-2:]):
        if found := [name for name, pattern in _PLACES.items() if re.search(pattern, trace[start:])]:
            return found[0]
    return None
