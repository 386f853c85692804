"""One study with findings: a 15 MB film and its dictation in, an SR out.

On a CPU, the time runs from the C-STORE to `cxrd serve` until a PACS has both SRs. On a GPU, it runs from the file to
the SRs in memory, and both sides run the bundle's own model, Flan-T5-XL, on MID-M's prompt.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from pydicom import Dataset, dcmread
from pynetdicom import evt

from benchmarks.artifacts import ArtifactCache
from benchmarks.baselines import PYTORCH_FP32
from benchmarks.baselines.encoders import get_encoder_loaders
from benchmarks.baselines.generators import get_generator_loaders, load_tokenizer
from benchmarks.baselines.pipeline import BaselinePipeline, BundleHeads
from benchmarks.baselines.prompts import BaselinePromptBuilder
from benchmarks.baselines.receivers import start_storescp
from benchmarks.inputs import load_pixel_arrays, make_films
from benchmarks.targets import Target, make_limit_target, make_speedup_target, require
from benchmarks.timing import Timings, format_duration, measure_on_inputs, print_table
from cxrd.net.pynetdicom_patches import get_connection
from cxrd.net.sockets import configure_socket
from cxrd.reports import SR_KINDS, build_report
from cxrd_models.analysis import Analyzer
from cxrd_models.drafting.inputs import CorpusExample
from cxrd_models.films import read_header
from tests.support.dicom_peers import Pacs, build_destination, send_instances
from tests.support.dictations import make_text_sr
from tests.support.images import save_dataset
from tests.support.orthanc import isolate_network
from tests.support.processes import TIMEOUT_S, Daemon

ROUND_COUNT = 7
TRIAL_COUNT = 6  # inputs in the trial that selects the fastest baselines
CHECKED_SCORE_COUNT = 3
GENERATORS_PER_DRAFTER = 2  # the two fastest are too close for a short trial to separate

_Pipelines = Mapping[str, BaselinePipeline]


class StudyInput(NamedTuple):
    film: Dataset
    dictation: Dataset
    findings: str
    film_path: Path


def run(artifacts: ArtifactCache, model: str) -> list[Target]:
    bundle, is_cpu = artifacts.get_bundle(model), artifacts.device == "cpu"
    scorer_model = model if is_cpu else "medimageinsight"
    drafter_models = ["flan-t5-base", "flan-t5-small"] if is_cpu else [model]
    heads = BundleHeads(bundle)
    pipelines = _create_pipelines(artifacts, scorer_model, drafter_models, heads)
    published_name, *assembled_names = pipelines
    tokenizer = load_tokenizer(artifacts, drafter_models[0])
    examples = BaselinePromptBuilder().select_typical_examples(ROUND_COUNT + 1, tokenizer)
    workload = f"One study with {artifacts.format_title(scorer_model)}"
    with tempfile.TemporaryDirectory(dir=artifacts.directory) as name:
        studies = _create_studies(examples, Path(name))
        if is_cpu:
            timings, memory_gb = _measure_over_network(bundle.path, pipelines, studies, Path(name))
        else:
            timings = _measure_in_process(bundle.path, pipelines, studies)
        _print_timings(workload, timings, published_name)
        checked_paths = [study.film_path for study in studies[1 : CHECKED_SCORE_COUNT + 1]]  # the first is the warm-up
        checked_scores = list(map(_get_score, timings["cxrd"].outputs[:CHECKED_SCORE_COUNT]))
        heads.check_scores(checked_scores, checked_paths, pipelines[published_name].encoder)
    for reports in timings["cxrd"].outputs:
        text = str(_list_values(reports, "TextValue"))
        require("from the dictated findings" in text, "cxrd did not draft from the findings.")

    cxrd_s = timings["cxrd"].median_s
    # Only the pipelines with the first drafter count towards a target.
    assembled_speedup = min(timings[name].median_s for name in assembled_names[:GENERATORS_PER_DRAFTER]) / cxrd_s
    if not is_cpu:
        return [make_speedup_target(workload, "the best PyTorch pipeline", 2, assembled_speedup)]
    print(f"\nPeak memory of daemon and worker: {memory_gb:.2f} GB")
    published_speedup = timings[published_name].median_s / cxrd_s
    min_assembled_speedup = 2 if model == "starter" else 1.5
    targets = [
        make_speedup_target(workload, f"the papers' pipeline in {PYTORCH_FP32}", 5, published_speedup),
        make_speedup_target(workload, "the best assembled pipeline", min_assembled_speedup, assembled_speedup),
    ]
    if model != "starter":
        targets.append(make_limit_target(f"Peak memory with {artifacts.format_title(model)}", 2.5, memory_gb, "GB"))
    return targets


def _create_studies(examples: Sequence[CorpusExample], directory: Path) -> list[StudyInput]:
    studies = []
    for film, example in zip(make_films(ROUND_COUNT + 1, 2500, 3000), examples, strict=True):
        findings = example.draft_input.findings
        film_path = save_dataset(film, directory / example.id)
        studies.append(StudyInput(film, make_text_sr(findings, film), findings, film_path))
    return studies


def _create_pipelines(
    artifacts: ArtifactCache, scorer_model: str, drafter_models: list[str], heads: BundleHeads
) -> dict[str, BaselinePipeline]:
    """Return the papers' pipeline, then for each drafter the pipelines of the fastest baselines on this machine."""
    prompt_builder = BaselinePromptBuilder()
    tokenizer = load_tokenizer(artifacts, drafter_models[0])
    encoder_loaders = get_encoder_loaders(artifacts, scorer_model)
    published_pipeline = BaselinePipeline(
        encoder_loaders[PYTORCH_FP32](),
        heads,
        BaselinePromptBuilder(as_published=True),
        get_generator_loaders(artifacts, drafter_models[0])[PYTORCH_FP32](),
        tokenizer,
    )
    pipelines = {f"The papers': {PYTORCH_FP32}, `{drafter_models[0]}`": published_pipeline}

    image_size = heads.settings.image_size
    trial_batches = [pixel_array[np.newaxis] for pixel_array in load_pixel_arrays(TRIAL_COUNT, image_size, image_size)]
    encoder_name, encoder = _rank_baselines(encoder_loaders, trial_batches)[0]
    # The trial's reports differ from those that are timed later.
    trial_examples = prompt_builder.select_typical_examples(ROUND_COUNT + 1 + TRIAL_COUNT, tokenizer)[-TRIAL_COUNT:]
    trial_prompts = [prompt_builder.build_prompt(example.draft_input) for example in trial_examples]
    for drafter_model in drafter_models:
        generator_loaders = get_generator_loaders(artifacts, drafter_model)
        for generator_name, generator in _rank_baselines(generator_loaders, trial_prompts)[:GENERATORS_PER_DRAFTER]:
            name = f"Assembled: {encoder_name}, then `{drafter_model}` on {generator_name}"
            pipelines[name] = BaselinePipeline(encoder, heads, prompt_builder, generator, tokenizer)
    return pipelines


def _rank_baselines(loaders: Mapping[str, Callable[[], Any]], inputs: Sequence[object]) -> list[tuple[str, Any]]:
    """Load every baseline but the reference, and return them with their names, fastest first."""
    baselines = {name: loader() for name, loader in loaders.items() if name != PYTORCH_FP32}
    timings = measure_on_inputs(baselines, inputs)
    return [(name, baselines[name]) for name in sorted(baselines, key=lambda name: timings[name].median_s)]


def _measure_over_network(
    bundle_directory: Path, pipelines: _Pipelines, studies: Sequence[StudyInput], directory: Path
) -> tuple[dict[str, Timings], float]:
    """Return the timings from C-STORE to the PACS, and cxrd's peak memory in GB."""
    with ExitStack() as stack:
        stack.enter_context(isolate_network())
        pacs = stack.enter_context(closing(Pacs()))
        inbox_directory = directory / "inbox"
        storescp_port = start_storescp(stack, inbox_directory)
        daemon = Daemon(directory, bundle_directory, destinations=[build_destination(pacs.port)])
        stack.callback(daemon.stop)
        daemon_port = daemon.port

        def run_cxrd(study: StudyInput) -> list[Dataset]:
            previous_count = len(pacs.stored)
            _send_datasets(daemon_port, study.dictation, study.film)
            return pacs.wait_for_reports(previous_count + len(SR_KINDS))[previous_count:]

        def run_baseline(pipeline: BaselinePipeline, study: StudyInput) -> list[Dataset]:
            # The baseline does not have to detect the files or parse the dictation.
            _send_datasets(storescp_port, study.dictation, study.film)
            film = dcmread(inbox_directory / f"CR.{study.film.SOPInstanceUID}")
            report = pipeline.create_report(film, study.findings)
            _send_datasets(pacs.port, report, called_ae_title="PACS")
            return [report]

        baselines = {name: partial(run_baseline, pipeline) for name, pipeline in pipelines.items()}
        timings = measure_on_inputs({"cxrd": run_cxrd, **baselines}, studies)
        return timings, _get_peak_memory_bytes(daemon.process.pid) / 1e9


def _measure_in_process(
    bundle_directory: Path, pipelines: _Pipelines, studies: Sequence[StudyInput]
) -> dict[str, Timings]:
    """Return the timings from the film's file to encoded SRs."""
    analyzer = Analyzer(bundle_directory)

    def run_cxrd(study: StudyInput) -> list[Dataset]:
        analysis = analyzer.draft_from_findings(analyzer.analyse(study.film_path), study.findings)
        header = read_header(study.film_path)
        assert header is not None
        return [dcmread(BytesIO(build_report(kind, analysis, header).data)) for kind in SR_KINDS]

    def run_baseline(pipeline: BaselinePipeline, study: StudyInput) -> list[Dataset]:
        report = pipeline.create_report(dcmread(study.film_path), study.findings)
        report.save_as(BytesIO())
        return [report]

    baselines = {name: partial(run_baseline, pipeline) for name, pipeline in pipelines.items()}
    return measure_on_inputs({"cxrd": run_cxrd, **baselines}, studies)


def _print_timings(workload: str, timings: Mapping[str, Timings], published_name: str) -> None:
    scores = {name: np.array(list(map(_get_score, timings[name].outputs))) for name in timings}
    rows = [
        [
            name,
            format_duration(timings[name].median_s),
            f"{timings[name].median_s / timings['cxrd'].median_s:.2f}x",
            f"{abs(scores[name] - scores[published_name]).mean():.3f}",
        ]
        for name in timings
    ]
    header = [workload, f"Median of {ROUND_COUNT}", "cxrd's speed-up", "Mean difference of scores from the papers'"]
    print_table(header, rows)


def _send_datasets(port: int, *datasets: Dataset, called_ae_title: str = "CXRD") -> None:
    handlers = [(evt.EVT_CONN_OPEN, lambda event: configure_socket(get_connection(event.assoc), TIMEOUT_S))]
    statuses = send_instances(port, *datasets, called=called_ae_title, evt_handlers=handlers)
    require(set(statuses) == {0}, f"A C-STORE failed: the statuses were {statuses}.")


def _list_values(reports: list[Dataset], keyword: str) -> list[Any]:
    return [element.value for report in reports for element in report.iterall() if element.keyword == keyword]


def _get_score(reports: list[Dataset]) -> float:
    return float(_list_values(reports, "NumericValue")[0])


def _get_peak_memory_bytes(pid: int) -> int:
    """Return the sum of the peak resident sizes of a process and its descendants, which bounds their joint peak."""
    total_kib = 0
    parent = psutil.Process(pid)
    for process in (parent, *parent.children(recursive=True)):
        status = Path(f"/proc/{process.pid}/status").read_text()
        total_kib += int(status.partition("VmHWM:")[2].split()[0])
    return total_kib * 1024
