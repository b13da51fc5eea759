# The official server, which has tensorflow-text's ops built in, and our config.
# Mount the folder of versions at /models/translator.
FROM tensorflow/serving:2.20.0

COPY models.config /etc/serving/

# An export queues its own requests, so the server's batching stays off.
# A request holds a thread while it waits. Under overload, the export can refuse only those that
# have one, so there are more threads than it lets wait.
# The largest request that an export takes can need minutes, and REST would be cut at 30 seconds.
ENTRYPOINT ["tensorflow_model_server", \
    "--port=8500", \
    "--rest_api_port=8501", \
    "--model_config_file=/etc/serving/models.config", \
    "--grpc_max_threads=1024", \
    "--rest_api_num_threads=1024", \
    "--rest_api_timeout_in_ms=600000"]
