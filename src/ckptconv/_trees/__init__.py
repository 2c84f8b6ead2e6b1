"""Named blobs, in a folder, a zip or a tar, and the sources that users name."""
