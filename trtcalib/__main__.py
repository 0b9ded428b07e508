"""`python -m trtcalib`"""

from trtcalib.cli.main import main

main(prog_name="trtcalib")
