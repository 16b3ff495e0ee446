"""Reading and writing files: directories and zips, images, MAT files."""
