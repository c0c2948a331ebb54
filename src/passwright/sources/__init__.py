"""What people start from: a model's name or its folder, and text, pictures or sound."""
