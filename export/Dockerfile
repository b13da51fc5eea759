# The official server, which has tensorflow-text's ops built in, and our two configs.
# Mount the folder of versions at /models/translator.
FROM tensorflow/serving:2.20.0

COPY models.config batching.config /etc/serving/

ENTRYPOINT ["tensorflow_model_server", \
    "--port=8500", \
    "--rest_api_port=8501", \
    "--model_config_file=/etc/serving/models.config", \
    "--enable_batching=true", \
    "--batching_parameters_file=/etc/serving/batching.config"]
