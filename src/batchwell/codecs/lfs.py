"""Names the small text file that Git LFS leaves in place of one that was not fetched."""

LFS_SIGNATURE = b"version https://git-lfs.github.com/spec/"
LFS_POINTER = "a Git LFS pointer, which stands in for a file that was not fetched"
LFS_FIX = "Run `git lfs pull` in its repository"
