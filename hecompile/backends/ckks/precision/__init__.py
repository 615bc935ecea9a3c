"""How many bits each value needs, and the modulus chain that provides them."""
