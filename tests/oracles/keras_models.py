"""Real Keras saves models in each of its formats, in the working directory."""

import keras
import numpy as np
from keras import layers


class Towers(keras.Model):
    """Its groups are named after attributes, or after classes where it lists them."""

    def __init__(self):
        super().__init__()
        self.item_embedding = layers.Embedding(11, 4, name="item")
        self.user = layers.Embedding(13, 4, name="user")
        self.head = layers.Dense(2, name="head")

    def call(self, ids):
        return self.head(self.user(ids) * self.item_embedding(ids))


def functional():
    ids = keras.Input((1,), dtype="int32")
    inner = keras.Sequential([layers.Embedding(11, 4, name="item")], name="tower")
    mixed = layers.Embedding(13, 4, name="user")(ids) * inner(ids)
    mixed = layers.Dense(8, use_bias=False, name="embedding_projection")(mixed)
    return keras.Model(ids, layers.Dense(2, name="head")(mixed))


keras.utils.set_random_seed(0)
for name, model in {"functional": functional(), "subclassed": Towers()}.items():
    model.compile("adam", "mse")
    model.train_on_batch(np.arange(4)[:, None], np.ones((4, 1, 2)))
    model.save(f"{name}.keras")
    model.save_weights(f"{name}.weights.h5")
    if name == "functional":
        model.save(f"{name}.h5")
        model.save(f"{name}_folder", zipped=False)
    tables = [layer for layer in model._flatten_layers() if isinstance(layer, layers.Embedding)]
    np.savez(name, **{f"{layer.name}/parameters": layer.embeddings.numpy() for layer in tables})
