"""The layers of SSD and of the R-CNN family."""
