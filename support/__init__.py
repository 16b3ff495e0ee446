"""Infrastructure that a reader of the method can skip. It holds no model, loss, schedule or optimizer step."""
