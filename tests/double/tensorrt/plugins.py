"""The double's own operators, in NumPy, for onnx's reference evaluator."""

import ml_dtypes
import numpy as np
from onnx.reference.op_run import OpRun


class TRT_FP8QuantizeLinear(OpRun):
    op_domain = "trt"

    def _run(self, x, scale):
        return (np.clip(x / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32),)


class TRT_FP8DequantizeLinear(OpRun):
    op_domain = "trt"

    def _run(self, codes, scale):
        return (codes * scale,)


class EfficientNMS_TRT(OpRun):
    def _run(self, boxes, scores, *, score_threshold, iou_threshold, max_output_boxes, background_class, box_coding=0, **_):  # fmt: skip
        if box_coding:
            boxes = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
        images, classes = len(scores), scores.shape[2]
        count, kept = np.zeros((images, 1), np.int32), np.zeros((images, max_output_boxes, 4), np.float32)
        best, labels = np.zeros(kept.shape[:2], np.float32), np.zeros(kept.shape[:2], np.int32)
        is_dropped = (scores < score_threshold) | (np.arange(classes) == background_class)
        for image, flat in enumerate(np.where(is_dropped, -32768, scores).reshape(images, -1)):
            for place in np.argsort(-flat, kind="stable"):
                box, label, found = boxes[image, place // classes], place % classes, count[image, 0]
                if found == max_output_boxes or (flat[place] == -32768 and score_threshold >= 0.007):
                    break
                rivals = kept[image, :found][labels[image, :found] == label]
                shared = np.clip(np.minimum(box[2:], rivals[:, 2:]) - np.maximum(box[:2], rivals[:, :2]), 0, None).prod(
                    1
                )
                areas = (box[2:] - box[:2]).prod() + (rivals[:, 2:] - rivals[:, :2]).prod(1)
                if not (shared / (areas - shared) >= iou_threshold).any():
                    kept[image, found], best[image, found], labels[image, found] = box, flat[place], label
                    count[image] += 1
        return count, kept, best, labels


class MultiscaleDeformableAttnPlugin_TRT(OpRun):
    def _run(self, value, shapes, starts, at, shares):
        image, head = np.arange(len(value)).reshape(-1, 1, 1, 1), np.arange(value.shape[2]).reshape(-1, 1)
        total = 0
        for level, ((height, width), start) in enumerate(zip(shapes, starts, strict=True)):
            x, y = at[:, :, :, level, :, 0] * width - 0.5, at[:, :, :, level, :, 1] * height - 0.5
            for column, row in ((np.floor(x) + i, np.floor(y) + j) for i in (0, 1) for j in (0, 1)):
                is_inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
                weight = (1 - abs(x - column)) * (1 - abs(y - row)) * is_inside * shares[:, :, :, level]
                pixel = np.where(is_inside, start + row * width + column, 0).astype(int)
                total += (value[image, pixel, head] * weight[..., None]).sum(3)
        return (total.astype(np.float32),)


PLUGINS = [TRT_FP8QuantizeLinear, TRT_FP8DequantizeLinear, EfficientNMS_TRT, MultiscaleDeformableAttnPlugin_TRT]
