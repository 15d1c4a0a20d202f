"""Passes gRPC calls on to buildbox-casd unchanged, but for the API versions that it announces.

It starts at 2.1, and Bazel 7 insists on 2.0. Arguments: the server's port, and the one to serve.
"""

import concurrent.futures
import sys

import grpc
from buildstream._protos.build.bazel.remote.execution.v2.remote_execution_pb2 import (
    ServerCapabilities,
)

UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
channel = grpc.insecure_channel(f"127.0.0.1:{sys.argv[1]}", UNLIMITED)


class Forward(grpc.GenericRpcHandler):
    def service(self, call):
        def forward(requests, context):
            try:
                for response in channel.stream_stream(call.method)(requests):
                    if call.method.endswith("/GetCapabilities"):
                        capabilities = ServerCapabilities.FromString(response)
                        capabilities.low_api_version.minor = 0
                        response = capabilities.SerializeToString()
                    yield response
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.stream_stream_rpc_method_handler(forward)


server = grpc.server(concurrent.futures.ThreadPoolExecutor(16), [Forward()], options=UNLIMITED)
server.add_insecure_port(f"127.0.0.1:{sys.argv[2]}")
server.start()
server.wait_for_termination()
