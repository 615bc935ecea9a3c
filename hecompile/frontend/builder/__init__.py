"""What an operator's lowering builds with: tensors, linear maps and client steps."""
