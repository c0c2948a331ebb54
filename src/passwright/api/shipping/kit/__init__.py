"""The scripts that `pack` copies into a folder. They run on the device, so they import nothing of ours."""
