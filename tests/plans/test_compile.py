import pytest
import torch

from bench import cases as more
from bench.cases import as_int8, box_nms_case, proposals_case, roi_align_case
from bench.gpu.plans import plan_for
from deploycc import InputError
from deploycc.errors import DeployccError
from deploycc.forms.plans import paste_plan, place_plan
from deploycc.ops import BoxCoding
from deploycc.ops.resize_pad import resize_plan
from deploycc.plans.compile import DEFAULT_ARCHITECTURES, compile_plans
from deploycc.plans.schema import Plan


def form_plans(name, k):
    form, _ = more.form_case(0, name, k=k, count=1, size=(8, 8))
    return [place_plan(form), *([paste_plan(form)] if form.has_masks else [])]


def test_the_other_families_kernels_compile_for_the_oldest_and_the_newest_architecture():
    solo = {"grids": (40, 36, 24, 16, 12), "size": (8, 8), "classes": 80, "channels": 256, "batch": 1}
    cases = [
        more.mask_nms_case(0, "dynamic", dtype=torch.float16, **solo),
        more.mask_nms_case(0, "given", method="greedy", **solo),
        more.top_k_case(0, lengths=(9,) * 5, k=1000),
        more.class_nms_case(0, rows=5000, classes=80, batch=1),
        more.panoptic_case(0, slots=128, side=3, dtype=torch.float16),
        more.keypoints_case(0, rows=1, joints=17, side=56, canvas=(8, 8), dtype=torch.float16),
        more.onnx_nms_case(0, rows=1, classes=1),
    ]
    plans = [*(plan_for(*case) for case in cases), *map(resize_plan, ("opencv", "corners", "pillow"))]
    plans += [plan for name in more.FORMS if name != "box_masks" for plan in form_plans(name, 100)]
    for plan in compile_plans(plans, [75, 120]):
        assert all(kernel.images[sm].shared_bytes <= 64 * 1024 for kernel in plan.kernels for sm in (75, 120))


def test_every_kernel_compiles_for_every_architecture():
    half = {"dtype": torch.float16}
    cases = [
        roi_align_case(0, rois=1, channels=256, canvas=(32, 32), size=(7, 7), **half),
        as_int8(roi_align_case(0, rois=1, channels=256, canvas=(32, 32), size=(14, 14))),
        proposals_case(0, canvas=(32, 32), pre_nms_top_k=1000, post_nms_top_k=1000, **half),
        box_nms_case(0, rois=1000, classes=91, **half),
    ]
    plans = [plan_for(*case) for case in cases] + [resize_plan(), *form_plans("box_masks", 100)]
    assert DEFAULT_ARCHITECTURES == (75, 80, 86, 89, 90, 100, 120)
    for plan in compile_plans(plans, DEFAULT_ARCHITECTURES):
        assert Plan.model_validate_json(plan.model_dump_json()) == plan
        for launch in (launch for variant in plan.variants for launch in variant.launches):
            images = plan.kernels[launch.kernel].images
            assert tuple(images) == DEFAULT_ARCHITECTURES
            for image in images.values():
                assert image.cubin.startswith(b"\x7fELF") and b"deploycc/kernels" not in image.cubin
                assert image.parameters >= len(launch.arguments) and image.shared_bytes <= 48 * 1024


def test_unusual_settings_compile():
    cases = [
        roi_align_case(
            0, rois=1, channels=3, canvas=(32, 32), levels=1, size=(1, 1), samples=0, aligned=True, mode="max"
        ),
        proposals_case(0, canvas=(32, 32), strides=(4,), levels=1, ratios=(1,), pre_nms_top_k=16384, post_nms_top_k=1),
        box_nms_case(
            0, rois=1, classes=2, max_detections=1, first_label=0, shift_up_to=0, coding=BoxCoding(min_growth=-4)
        ),
        box_nms_case(0, rois=8192, classes=2, batch=1, max_detections=4096),
        box_nms_case(0, rois=100, classes=1204, batch=1),
    ]
    plans = [plan_for(*case) for case in cases] + [form_plans("box_masks", k)[0] for k in (1, 4096)]
    for mode in ("corner_max", "pool", "mmcv_pool"):
        plan = plan_for(*roi_align_case(0, rois=1, channels=3, canvas=(32, 32), levels=1, size=(1, 1), mode=mode))
        plans.append(plan.model_copy(update={"kernels": plan.kernels[:1]}))
    for plan in compile_plans(plans, [75]):
        assert all(kernel.images[75].shared_bytes <= 64 * 1024 for kernel in plan.kernels)  # All that sm 75 has.


def test_an_image_serves_later_minor_versions_only_where_cuda_allows():
    (kernel,) = compile_plans([resize_plan()], [80, 86, 120])[0].kernels
    assert kernel.image_for(89) == kernel.images[86] != kernel.image_for(80)
    for sm in (75, 90, 121):
        with pytest.raises(InputError, match=f"sm 80, 86, 120, but this GPU is sm {sm}.*--sm {sm}"):
            kernel.image_for(sm)


def test_an_unknown_architecture_is_refused():
    with pytest.raises(InputError, match=r"sm 61.*Choose from 75"):
        compile_plans([resize_plan()], [61])


def test_the_interpreter_catches_a_write_out_of_range(interpreter):
    plan = resize_plan()
    short = plan.model_copy(update={"outputs": (plan.outputs[0].model_copy(update={"shape": (3,)}), *plan.outputs[1:])})
    sizes = dict.fromkeys(("source_width", "bgr", "height", "width", "canvas_height", "canvas_width"), 2)
    with pytest.raises(DeployccError, match="wrote outside"):
        interpreter.run(short, [torch.zeros(2, 6, dtype=torch.uint8).numpy()], **sizes)
