"""The process of one contender. The peers run it on Python 3.11, without resift.

Each input line is {"query", "passages", "batch_size"}, and each output line {"seconds", "logits"}.
resift also accepts "top_k", which enables the cascade; passages outside the top k get a logit of -inf.
"""

import json
import math
import os
import sys
import time
from pathlib import Path

MAX_LENGTH = 512


def load_resift(model: str, precision: str, long: str, thread_count: int):
    from resift import Reranker

    reranker = Reranker(model, device="cpu", precision=precision, long=long, threads=thread_count)
    print(reranker.info, file=sys.stderr)

    def compute_logits(query, passages, batch_size, top_k=None):
        logits = [-math.inf] * len(passages)
        for hit in reranker.rerank(query, passages, top_k, cascade=bool(top_k)):
            logits[hit.index] = hit.logit
        return logits

    return compute_logits


def load_peer(model: str, backend: str, precision: str, export_directory: Path, thread_count: int):
    """None if the CPU does not support `precision`."""
    import torch

    torch.set_num_threads(thread_count)
    if backend != "torch":
        directory = export_directory / backend
        file_name = export_model(model, backend, precision, directory)
        options = get_thread_options(backend, thread_count)
        encoder = load_encoder(directory, backend, file_name=file_name, **options)
    elif precision == "fp32":
        encoder = load_encoder(model, backend)
    elif torch.ops.mkldnn._is_mkldnn_bf16_supported():
        encoder = load_encoder(model, backend, dtype=torch.bfloat16)
    else:
        return None
    encoder.max_seq_length = min(encoder.max_seq_length, MAX_LENGTH)

    def compute_logits(query, passages, batch_size):
        return encoder.predict([(query, passage) for passage in passages], batch_size=batch_size).tolist()

    return compute_logits


def load_encoder(model, backend: str, **model_kwargs):
    from sentence_transformers import CrossEncoder
    from torch.nn import Identity

    return CrossEncoder(
        str(model), device="cpu", backend=backend, activation_fn=Identity(), model_kwargs=model_kwargs
    )


def get_thread_options(backend: str, thread_count: int) -> dict:
    if backend == "openvino":
        return {"ov_config": {"INFERENCE_NUM_THREADS": thread_count}}
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 0 if thread_count == os.cpu_count() else thread_count  # 0 is its default.
    return {"session_options": options}


def export_model(model: str, backend: str, precision: str, directory: Path) -> str:
    """Export and quantize `model`, unless that is done. Return the file's name, relative to `directory`."""
    pattern = "onnx/model{}.onnx" if backend == "onnx" else "openvino/openvino_model{}.xml"
    float_file_name = pattern.format("")
    file_name = float_file_name if precision == "float" else pattern.format(f"_{precision}")
    if not (directory / float_file_name).exists():
        load_encoder(model, backend, export=True).save_pretrained(str(directory), create_model_card=False)
    if not (directory / file_name).exists():
        encoder = load_encoder(directory, backend, file_name=float_file_name)
        quantize_model(encoder, backend, precision, directory)
    return file_name


def quantize_model(encoder, backend: str, precision: str, directory: Path) -> None:
    from sentence_transformers import (
        export_dynamic_quantized_onnx_model,
        export_static_quantized_openvino_model,
    )

    if backend == "onnx":
        export_dynamic_quantized_onnx_model(encoder, precision, str(directory), file_suffix=precision)
        return
    import openvino
    from nncf import compress_weights
    from optimum.intel import OVQuantizationConfig

    if precision == "int8_weights":  # What optimum's `load_in_8bit` does.
        path = directory / f"openvino/openvino_model_{precision}.xml"
        openvino.save_model(compress_weights(encoder.transformers_model.model), path, compress_to_fp16=False)
        return
    # Calibration fails on an input that the export lacks, such as DeBERTa-v3's token_type_ids.
    encoder.tokenizer.model_input_names = list(encoder.transformers_model.input_names)
    export_static_quantized_openvino_model(
        encoder,
        OVQuantizationConfig(num_samples=32),
        str(directory),
        dataset_name=str(directory.parent / "calibration"),
        dataset_config_name="default",
        dataset_split="train",
        column_name="text",
        file_suffix=precision,
    )


def load_scorer(
    model: str, export_directory: Path, backend: str, precision: str, long: str, thread_count: int
):
    if backend == "resift":
        return load_resift(model, precision, long, thread_count)
    return load_peer(model, backend, precision, export_directory, thread_count)


def run_worker(load_function) -> None:
    """`load_function` takes the command's arguments, as `load_scorer` does."""
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The libraries print to stdout, which would corrupt the responses.
    model, export_directory, backend, precision, long, threads = sys.argv[1:]
    thread_count = int(threads)
    # The affinity also limits the tokenizers' thread pools.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:thread_count])
    compute_logits = load_function(model, Path(export_directory), backend, precision, long, thread_count)
    print(json.dumps(compute_logits is not None), file=responses)
    for line in sys.stdin:
        request = json.loads(line)
        start_time = time.perf_counter()
        logits = compute_logits(**request)
        print(json.dumps({"seconds": time.perf_counter() - start_time, "logits": logits}), file=responses)


if __name__ == "__main__":
    run_worker(load_scorer)
