"""OpenCV's pixels from Pillow's codecs. Each module has a `decode(content, color)`, as `images.decode_image` has.

Pillow parses all metadata and gives up on what it finds odd, where OpenCV's codecs pass over it. So Pillow is given
a file without metadata. The two also convert depths, inks, alpha and gray in different ways.
"""
