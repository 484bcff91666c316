/* Python access to the fields of Native classes, through one getter and one setter.
   Cython's `cdef public` generates four functions for each field, which is a fifth of the build time. */

typedef enum { FIELD_INT64, FIELD_DOUBLE, FIELD_FLAG, FIELD_VIEW, FIELD_OBJECT } FieldKind;

typedef struct {
    const char *owner_name, *name, *type_name;
    FieldKind kind;
    size_t offset;
    PyTypeObject *type; /* of a FIELD_OBJECT */
    PyGetSetDef descriptor;
} Field;

static Field *get_field_table(void); /* generated, after the structures */

static PyObject *get_field(PyObject *self, void *closure) {
    Field *field = closure;
    void *address = (char *)self + field->offset;
    switch (field->kind) {
    case FIELD_INT64: return PyLong_FromLongLong(*(long long *)address);
    case FIELD_DOUBLE: return PyFloat_FromDouble(*(double *)address);
    case FIELD_FLAG: return PyBool_FromLong(*(int *)address);
    case FIELD_OBJECT: return Py_NewRef(*(PyObject **)address);
    default: break;
    }
    /* A typed view starts with a pointer to its Cython memoryview. Return the object that was assigned. */
    PyObject *view = *(PyObject **)address;
    return view && view != Py_None ? PyObject_GetAttrString(view, "base") : Py_NewRef(Py_None);
}

static int set_field(PyObject *self, PyObject *value, void *closure) {
    Field *field = closure;
    void *address = (char *)self + field->offset;
    if (!value || (field->type && value != Py_None && !PyObject_TypeCheck(value, field->type))) {
        PyErr_Format(PyExc_TypeError, "%s.%s must be %s, got %s", field->owner_name, field->name, field->type_name,
                     value ? Py_TYPE(value)->tp_name : "a deletion");
        return -1;
    }
    switch (field->kind) {
    case FIELD_INT64: *(long long *)address = PyLong_AsLongLong(value); break;
    case FIELD_DOUBLE: *(double *)address = PyFloat_AsDouble(value); break;
    case FIELD_FLAG: *(int *)address = PyObject_IsTrue(value); break;
    default: Py_SETREF(*(PyObject **)address, Py_NewRef(value));
    }
    return PyErr_Occurred() ? -1 : 0;
}

/* Add a descriptor for each field to its class. `types` maps every type name in the table to its class. */
static int add_field_descriptors(PyObject *types) {
    for (Field *field = get_field_table(); field->name; field++) {
        PyTypeObject *owner = (PyTypeObject *)PyDict_GetItemString(types, field->owner_name);
        field->type = (PyTypeObject *)PyDict_GetItemString(types, field->type_name);
        field->descriptor = (PyGetSetDef){field->name, get_field, set_field, NULL, field};
        if (field->kind == FIELD_VIEW) /* Cython's own setter acquires the buffer */
            field->descriptor.set = ((PyGetSetDescrObject *)PyDict_GetItemString(owner->tp_dict, field->name))->d_getset->set;
        PyObject *descriptor = PyDescr_NewGetSet(owner, &field->descriptor);
        if (!descriptor || PyDict_SetItemString(owner->tp_dict, field->name, descriptor) < 0) return -1;
        Py_DECREF(descriptor);
        PyType_Modified(owner);
    }
    return 0;
}
