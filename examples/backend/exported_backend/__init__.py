"""A back end that compiles nothing: it saves each method with torch.export, weights included."""
