"""One file per op family: the plain-JAX reference, the declaration, the public function."""
