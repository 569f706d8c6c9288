"""Detectron2's and MMDetection's own R-CNNs, from their model zoos' configs."""

import pickle
from pathlib import Path
from typing import Any

import torch

from bench.oracles.mmdetection_oracle import inference_settings

_D2 = "COCO-InstanceSegmentation/mask_rcnn_{}.yaml"
_MM = "mask_rcnn/mask-rcnn_{}_1x_coco.py"
_IMAGENET = {"PIXEL_MEAN": [123.675, 116.28, 103.53], "PIXEL_STD": [58.395, 57.12, 57.375]}
# A zoo config and its changes, by dotted key. "fpn" takes trained weights from torchvision, and so its conventions.
DETECTRON2: dict[str, tuple[str, dict[str, Any]]] = {
    "fpn": (
        _D2.format("R_50_FPN_1x"),
        {**_IMAGENET, "INPUT.FORMAT": "RGB", "RESNETS.STRIDE_IN_1X1": False, "ROI_HEADS.NUM_CLASSES": 90},
    ),
    "c4": (_D2.format("R_50_C4_1x"), {}),
    "dc5": (_D2.format("R_50_DC5_1x"), {}),
    "resnext": (_D2.format("X_101_32x8d_FPN_3x"), {}),
    "gn": ("Misc/mask_rcnn_R_50_FPN_3x_gn.yaml", {}),
    "custom": (
        "Misc/mask_rcnn_R_50_FPN_1x_cls_agnostic.yaml",
        {
            "ROI_HEADS.NUM_CLASSES": 3,
            "ANCHOR_GENERATOR.SIZES": [[16, 24], [40, 56], [80, 110], [160, 220], [320, 440]],
            "ANCHOR_GENERATOR.ASPECT_RATIOS": [[0.33, 1.5]],
            "ANCHOR_GENERATOR.OFFSET": 0.5,
            "PROPOSAL_GENERATOR.MIN_SIZE": 4,
            "RPN.CONV_DIMS": [-1, -1],
            "ROI_BOX_HEAD.POOLER_TYPE": "ROIPool",
            "ROI_MASK_HEAD.POOLER_TYPE": "ROIAlign",
            "ROI_MASK_HEAD.POOLER_SAMPLING_RATIO": 2,
            "ROI_HEADS.NMS_THRESH_TEST": 0.4,
        },
    ),
    "faster": ("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml", {}),
}
MMDETECTION: dict[str, tuple[str, dict[str, Any]]] = {
    "fpn": (_MM.format("r50_fpn"), {"roi_head.bbox_head.num_classes": 90, "roi_head.mask_head.num_classes": 90}),
    "c4": (_MM.format("r50-caffe-c4"), {}),
    "dc5": ("faster_rcnn/faster-rcnn_r50-caffe-dc5_1x_coco.py", {}),
    "resnext": (_MM.format("x101-32x4d_fpn"), {}),
    "gn": ("gn/mask-rcnn_r50_fpn_gn-all_2x_coco.py", {}),
    "custom": (
        _MM.format("r50-caffe_fpn"),
        {
            "roi_head.bbox_head.num_classes": 3,
            "roi_head.bbox_head.reg_class_agnostic": True,
            "roi_head.mask_head.num_classes": 3,
            "rpn_head.anchor_generator.scales": [4, 7],
            "rpn_head.anchor_generator.ratios": [0.33, 1.5],
            "rpn_head.anchor_generator.center_offset": 0.5,
            "rpn_head.num_convs": 2,
            "roi_head.bbox_roi_extractor.finest_scale": 40,
            "roi_head.bbox_roi_extractor.roi_layer.pool_mode": "max",
            "roi_head.mask_roi_extractor.roi_layer.aligned": False,
            "test_cfg.rcnn.mask_thr_binary": 0.4,
        },
    ),
}


class Detectron2:
    def __init__(self, variant: str, small: bool) -> None:
        from detectron2 import model_zoo
        from detectron2.engine import DefaultPredictor

        file, changes = DETECTRON2[variant]
        config = model_zoo.get_config(file)
        if small:
            width = 32 if variant == "gn" else 16
            changes = changes | {
                "INPUT.MIN_SIZE_TEST": 150,
                "INPUT.MAX_SIZE_TEST": 250,
                "TEST.DETECTIONS_PER_IMAGE": 12,
                "RPN.PRE_NMS_TOPK_TEST": 100,
                "RPN.POST_NMS_TOPK_TEST": 40,
                "RESNETS.DEPTH": 50,
                "RESNETS.WIDTH_PER_GROUP": 1 if variant == "resnext" else width,
                "RESNETS.RES2_OUT_CHANNELS": 4 * width,
                **dict.fromkeys(("RESNETS.STEM_OUT_CHANNELS", "FPN.OUT_CHANNELS", "ROI_BOX_HEAD.FC_DIM"), 64),
                **dict.fromkeys(("ROI_BOX_HEAD.CONV_DIM", "ROI_MASK_HEAD.CONV_DIM"), 64),
            }
        for key, value in (changes | {"DEVICE": "cpu", "WEIGHTS": ""}).items():
            config.merge_from_list([key if key.startswith(("INPUT", "TEST")) else f"MODEL.{key}", value])
        self._config, self._predictor = config, DefaultPredictor(config)
        self.model, self._published = self._predictor.model, variant in ("fpn", "c4")

    def detect(self, bgr: Any) -> dict[str, Any]:
        found = self._predictor(bgr)["instances"]
        masks = {"masks": found.pred_masks} if found.has("pred_masks") else {}
        results = {"boxes": found.pred_boxes.tensor, "scores": found.scores, "labels": found.pred_classes, **masks}
        return {name: value.numpy() for name, value in results.items()}

    def config(self) -> Any:
        return self._config.dump()

    def save(self, folder: Path) -> None:
        """As the model zoo does, or as training does."""
        from detectron2.checkpoint import DetectionCheckpointer

        (folder / "config.yaml").write_text(self.config())
        if self._published:
            arrays = {name: value.numpy() for name, value in self.model.state_dict().items()}
            (folder / "model.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "seeded"}))
        else:
            optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
            DetectionCheckpointer(self.model, str(folder), optimizer=optimizer).save("model", iteration=9)


class MmDetection:
    def __init__(self, variant: str, small: bool) -> None:
        import mmdet
        from mmdet.apis import init_detector
        from mmengine import Config

        file, changes = MMDETECTION[variant]
        config = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs" / file)
        if small:
            config.test_dataloader.dataset.pipeline[1].scale = (250, 150)
            limits = {"rpn.nms_pre": 100, "rpn.max_per_img": 16 if variant == "c4" else 40, "rcnn.max_per_img": 12}
            changes = changes | {f"test_cfg.{key}": value for key, value in limits.items()}
            changes |= {"backbone.depth": 50, "rpn_head.feat_channels": 64}
            changes |= {} if variant == "c4" else {"roi_head.bbox_head.fc_out_channels": 32}
        config.merge_from_dict({f"model.{key}": value for key, value in changes.items()})
        self._config, self.model = config, init_detector(config.copy(), device="cpu")

    def detect(self, bgr: Any) -> dict[str, Any]:
        from mmdet.apis import inference_detector

        found = inference_detector(self.model, bgr).pred_instances
        return {key.replace("bboxes", "boxes"): value.numpy() for key, value in found.items()}

    def config(self) -> Any:
        return inference_settings(self._config)

    def save(self, folder: Path) -> None:
        from mmengine.runner import save_checkpoint

        content = {"meta": {"cfg": self._config.pretty_text}, "state_dict": self.model.state_dict()}
        save_checkpoint(content, str(folder / "model.pth"))


FRAMEWORKS: dict[str, Any] = {"detectron2": Detectron2, "mmdetection": MmDetection}
MODELS = [*(f"detectron2-{name}" for name in DETECTRON2), *(f"mmdetection-{name}" for name in MMDETECTION)]
