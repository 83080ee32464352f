from nemoserve.cli.checkpoint_arguments import conversion_flags as conversion_flags  # TEMP  # noqa
from nemoserve.cli.checkpoint_arguments import refuse_serve_config as refuse_serve_config  # TEMP  # noqa
from nemoserve.cli.printing import print_table as print_table  # TEMP  # noqa
from nemoserve.cli.printing import size_text as size_text  # TEMP  # noqa
