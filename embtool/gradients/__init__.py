"""Reading gradients in any form as a stream of checked steps."""
