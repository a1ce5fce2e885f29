"""The features that rath itself implements as middleware or toolsets, one to a file or folder."""
