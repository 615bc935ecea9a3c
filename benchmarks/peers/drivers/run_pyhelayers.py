"""IBM HElayers on its SEAL back end: it imports the ONNX file and picks its own tile layout.

The weights stay in the clear. Memory grows quickly with --batch-size: at 4,096 images HElayers
estimates 15 GB (lola) and 28 GB (mlp_square) for the encoded weights alone. The community
edition is licensed for non-commercial use only.
"""

import os

from harness import Array, batches, clear_scores, make_trips, mnist, parse_arguments, report

INTEGER_BITS, FRACTION_BITS = 7, 25  # the most that fits six levels at degree 8192


def main() -> None:
    args = parse_arguments(__doc__, max_batch_size=4096)
    os.environ["OMP_NUM_THREADS"] = str(args.threads)
    import pyhelayers  # OpenMP reads its thread count when the library loads

    requirements = pyhelayers.HeRunRequirements()
    requirements.set_he_context_options([pyhelayers.SealCkksContext()])
    requirements.set_security_level(128)
    requirements.set_model_encrypted(False)
    requirements.set_integer_part_precision(INTEGER_BITS)
    requirements.set_fractional_part_precision(FRACTION_BITS)
    requirements.optimize_for_batch_size(args.batch_size)
    network = pyhelayers.NeuralNet()
    network.encode([str(args.path)], requirements)
    print(network.get_profile().to_string(), flush=True)
    context, codec = network.get_created_he_context(), pyhelayers.ModelIoEncoder(network)

    def encrypt(images: Array) -> pyhelayers.EncryptedData:
        request = pyhelayers.EncryptedData(context)
        codec.encode_encrypt(request, [images.astype(float)])
        return request

    def evaluate(request: pyhelayers.EncryptedData) -> pyhelayers.EncryptedData:
        response = pyhelayers.EncryptedData(context)
        network.predict(response, request)
        return response

    images = batches(args, mnist("test"))
    trips = make_trips(images, encrypt, evaluate, codec.decrypt_decode_output)
    sizes = len(trips.request.save_to_buffer()), len(context.save_to_buffer())
    report("pyhelayers", trips, clear_scores(args.path, images), *sizes)


if __name__ == "__main__":
    main()
