"""The callbacks for Lightning, Transformers and fastai, each of which is imported only with its own library."""
