"""Reading the boxes that labelling tools write. Each format has a module, and `finding` pairs files with images."""
