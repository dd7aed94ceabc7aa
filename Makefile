# `make test-gluon` is `python3 tasks.py test-gluon`, and so for every task.
Makefile: ;
%: always
	python3 tasks.py $@
always: ;
