"""How ranks can divide each op's call on DTensors. Importing this tells the ops."""

from tilewright.kernels.sharding import products as products, rows as rows, sequences as sequences
