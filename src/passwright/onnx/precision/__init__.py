"""Making a model fit narrower number formats: float16 for float32, and int32 for int64."""
