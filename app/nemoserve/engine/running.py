from nemoserve.engine.requests.handler import RequestHandler as RunningModel  # TEMP  # noqa
