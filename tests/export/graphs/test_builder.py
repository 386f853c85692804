import shutil

import numpy as np
import pytest

from cxrd_export.graphs.builder import write_graph
from cxrd_models.runtime import Session, get_weights_path


@pytest.mark.slow
def test_graph_over_2_gb_is_written_and_runs(tmp_path):
    graph_path = tmp_path / "large.onnx"
    table = np.zeros((2**19 + 1, 1024), np.float32)
    ramp = np.arange(1024, dtype=np.float32)
    table[-1] = ramp
    try:
        with write_graph(graph_path, "cpu") as graph:
            row = graph.add_node("Gather", table, graph.add_input("index", np.int64, [1]))
            graph.add_output("sum", graph.add_node("Add", row, ramp), np.float32, [1, 1024])
        assert get_weights_path(graph_path).stat().st_size > 2**31

        (actual,) = Session(graph_path, "cpu").create_binding().run("sum", index=np.array([len(table) - 1]))
        assert np.array_equal(actual[0], 2 * ramp)
    finally:
        shutil.rmtree(tmp_path)  # pytest would retain the 2 GB file
