from npusim.api.rpc_options import NPUTensorPipeRpcBackendOptions, _to_device, _to_device_map

__all__ = ["NPUTensorPipeRpcBackendOptions"]
