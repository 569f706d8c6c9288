import json

import pytest
import torch

from bench import cases
from bench.gpu.plans import plan_for
from deploycc.plans import tuning
from tests.support.forms import run_kernels

CASES = {
    "roi_align": lambda: cases.roi_align_case(0, rois=1, channels=72, canvas=(32, 32), size=(7, 7), batch=1),
    "proposals": lambda: cases.proposals_case(
        0, canvas=(64, 96), levels=1, batch=1, pre_nms_top_k=140, post_nms_top_k=20
    ),
    "box_nms": lambda: cases.box_nms_case(0, rois=70, classes=3, batch=1, max_detections=5),
    "mask_nms": lambda: cases.mask_nms_case(
        0, "dynamic", grids=(6,), size=(9, 15), classes=2, share=0.9, batch=1, pre_nms_top_k=5, max_detections=3
    ),
    "panoptic": lambda: cases.panoptic_case(0, slots=70, side=9, batch=1),
    "keypoints": lambda: cases.keypoints_case(0, rows=2, joints=1, side=9, canvas=(90, 200)),
}


@pytest.mark.parametrize("option", [1, -1])
@pytest.mark.parametrize("name", CASES)
def test_other_tiles_give_the_same_results(interpreter, name, option):
    op, inputs = CASES[name]()
    with tuning.tuned({}) as asked:
        default = plan_for(op, inputs)
    choices = {
        launch: {name: options[min(option, len(options) - 1)] for name, options in offered.items()}
        for launch, offered in asked.offered.items()
    }
    with tuning.tuned(choices):
        assert plan_for(op, inputs).kernels[0] != default.kernels[0]
        cases.assert_same(results := run_kernels(interpreter, op, inputs), op.reference(*inputs))
    assert results[0].any()
    assert plan_for(op, inputs) == default


def test_a_choice_holds_only_where_it_is_on_offer_and_for_its_types():
    def warps(chosen, dtype):
        with tuning.tuned({"BoxNms(float16,float32,int32) 0 find_candidates": {"warps": chosen}}):
            return plan_for(*cases.box_nms_case(0, rois=1, classes=2, dtype=dtype)).kernels[0].warps

    assert [warps(8, torch.float16), warps(32, torch.float16), warps(8, torch.float32)] == [8, 4, 4]


def test_a_plan_is_tuned_for_the_local_gpu_or_else_the_newest_that_was_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "TABLE", tmp_path / "tuned.json")
    tuning.TABLE.write_text(json.dumps({"86": {"a": {}}, "90": {"b": {}}}))
    asked = [([75, 86, 90, 120], 86), ([75, 86, 90, 120], None), ([86], 90), ([75, 90], 75), ([120], None)]
    assert ["".join(tuning.choices_for(*each)) for each in asked] == ["a", "b", "a", "", ""]
