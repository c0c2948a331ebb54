"""What any package may need: errors, safe files, versioned formats, wording and the child process."""
