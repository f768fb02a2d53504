"""Object detection: the outputs of SSD and YOLO, annotations, and COCO's mAP."""
